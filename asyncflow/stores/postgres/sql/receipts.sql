-- Receipts, as `stores/receipts.py` describes them: entries of the space 'transaction'.
--
-- * One is inserted empty, filled later in the same transaction, and cannot be committed empty.
-- * Its writer holds an advisory lock on the key, so that others can tell without waiting, and can find the writer.
-- * The run's row is read and never locked, as the application's transaction may be long.

create or replace function hold_key(work text, evict boolean) returns boolean language plpgsql as $$
declare
    hash bigint := hashtextextended('asyncflow transaction ' || work, 0);
begin
    if pg_try_advisory_xact_lock(hash) then
        return true;
    elsif evict then
        begin
            perform pg_terminate_backend(pid) from pg_locks
            where locktype = 'advisory' and granted and objsubid = 1 and (classid::bigint << 32 | objid::bigint) = hash
                and database = (select oid from pg_database where datname = current_database());
        exception when insufficient_privilege then
            -- Another role's transaction can only be waited for.
        end;
    end if;
    return false;
end $$;

create or replace function take_receipt(speaks integer, name text, held bigint, work text, evict boolean) returns text
language plpgsql as $$
declare
    owned bigint := (select number from run_named(name) where epoch = held);
begin
    perform check_format(speaks), durably();
    if owned is null then
        return 'stranger';
    elsif not hold_key(work, evict) then
        return 'busy';
    end if;
    insert into entries(space, key, run, value) values ('transaction', work, owned, '') on conflict do nothing;
    return case when found then 'yours' else 'done' end;
end $$;

-- Null if the transaction that took the key has been rolled back.
create or replace function fill_receipt(speaks integer, name text, held bigint, work text, result bytea) returns boolean
language plpgsql as $$
begin
    perform check_format(speaks);
    if not exists(select from run_named(name) where epoch = held) then
        return false;
    end if;
    update entries set value = result where space = 'transaction' and key = work and value = '';
    return case when found then true end;
end $$;

create or replace function find_receipt(
    speaks integer, name text, held bigint, work text, evict boolean,
    out result bytea, out is_busy boolean, out is_owned boolean
) language plpgsql as $$
begin
    perform check_format(speaks);
    is_owned := exists(select from run_named(name) where epoch = held);
    is_busy := not hold_key(work, evict and is_owned);
    result := (select value from entries where space = 'transaction' and key = work);
end $$;

create or replace function refuse_empty_receipt() returns trigger language plpgsql
set search_path from current set enable_seqscan = off as $$
begin
    if exists(select from entries where space = 'transaction' and key = new.key and value = '') then
        raise 'a task with transaction= cannot commit, or set all constraints immediate, before it returns'
            using errcode = 'AF002', hint = 'Its transaction commits when it returns, together with its result.';
    end if;
    return null;
end $$;

drop trigger if exists receipts_are_filled on entries;
create constraint trigger receipts_are_filled after insert on entries deferrable initially deferred
    for each row when (new.space = 'transaction') execute function refuse_empty_receipt();
