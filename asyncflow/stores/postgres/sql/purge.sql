-- Retention.

-- A watcher that was cancelled may be resumed, and would then retry a child that has failed.
create or replace function is_needed(child bigint, has_failed boolean) returns boolean language sql stable as $$
    select exists(
        select from watchers where run = child and (
            select status not in ('completed', 'purged') and (has_failed or status <> 'cancelled')
            from runs where number = watcher
        )
    )
$$;

-- A run loses its id at once and its rows a batch at a time, so nobody reads half a history.
create or replace function purge(speaks integer, before float8, most integer) returns boolean language plpgsql as $$
declare
    doomed bigint[];
    part record;
    deleted bigint;
begin
    perform check_format(speaks);
    if not pg_try_advisory_xact_lock(hashtextextended('asyncflow purge ' || current_schema, 0)) then
        return false;
    end if;
    doomed := array(select number from runs where status = 'purged');
    if doomed = '{}' then
        doomed := array(
            select number from runs where finished <= before and not is_needed(number, false)
            order by finished limit most for update skip locked
        );
        doomed := doomed || array(
            select number from runs
            where status = 'failed' and strpos(machine, chr(31)) > 0 and updated <= before
                and owner is null and refusers is null and not is_needed(number, true)
            order by number limit most - cardinality(doomed) for update skip locked
        );
        if doomed = '{}' then
            return false;
        end if;
        with taken as (
            update runs set id = null, status = 'purged', finished = null, owner = null
            where number = any(doomed) and not is_needed(number, status = 'failed') returning number
        )
        select array_agg(number) into doomed from taken;
        delete from successors where run = any(doomed);
    end if;
    for part in values
        ('history', 'run'), ('checkpoints', 'run'), ('inbox', 'run'), ('mail_keys', 'run'),
        ('watchers', 'run'), ('watchers', 'watcher'), ('entries', 'run')
    loop
        execute format(
            'delete from %1$I where ctid = any(array(select ctid from %1$I where %2$I = any($1) limit $2))',
            part.column1, part.column2
        ) using doomed, most;
        get diagnostics deleted = row_count;
        if deleted = most then
            return true;
        end if;
    end loop;
    delete from runs where number = any(doomed);
    return true;
end $$;
