-- Reading. Mail that has arrived counts as unread, whether or not it has been delivered.

create or replace function get_runs(speaks integer, names text[]) returns setof runs language plpgsql stable as $$
begin
    perform check_format(speaks);
    return query
        select number, id, machine, status, reason, owner, epoch, seq, checkpoint,
            least(due, (select min(due) from arrivals where run = number)), created, updated, crashes, finished,
            priority, superseded, parent, labels, asked, since, refusers, refusal, offered
        from unnest(names) name, lateral (select * from runs where brief(id) = brief(name) offset 0) named;
end $$;

-- The columns of a batch come first, and are null if the run goes on or its last batch is not `short`.
create or replace function endings(speaks integer, names text[], short integer)
returns table(first bigint, count integer, "time" float8, body bytea, run text) language plpgsql stable as $$
begin
    return query
        select last.seq, last.count, last.time, last.body, to_json(named)::text
        from get_runs(speaks, names) named left join lateral (
            select * from history h where h.run = named.number and named.status in ('completed', 'cancelled', 'failed')
            order by h.seq desc limit 1
        ) last on length(last.body) < short;
end $$;

create or replace function watched_by(speaks integer, name text) returns setof runs language plpgsql stable as $$
begin
    perform check_format(speaks);
    return query
        select * from get_runs(speaks, array(
            select (select id from runs where number = run) from watchers
            where watcher = (select number from run_named(name))
        )) where status in ('running', 'waiting', 'blocked');
end $$;

create or replace function scan(
    speaks integer, of_machine text, with_status text, before bigint, most bigint, unlisted text
) returns setof runs language plpgsql stable as $$
begin
    perform check_format(speaks);
    if right(of_machine, 1) = unlisted then
        return query
            select * from runs
            where right(machine, 1) = chr(31) and brief(machine) = brief(of_machine) and machine = of_machine
                and number < coalesce(before, 9223372036854775807) and id is not null
                and status = coalesce(with_status, status)
            order by number desc limit most;
        return;
    end if;
    return query
        select * from runs
        where number < coalesce(before, 9223372036854775807) and id is not null
            and coalesce(machine = of_machine, strpos(machine, unlisted) = 0) and status = coalesce(with_status, status)
        order by number desc limit most;
end $$;

create or replace function read_history(
    speaks integer, name text, first bigint, records bigint, backwards boolean, bytes bigint
) returns table(seq bigint, count integer, "time" float8, body bytea) language plpgsql stable as $$
declare
    wanted bigint := (select number from run_named(name));
    batches refcursor;
begin
    perform check_format(speaks);
    if backwards then
        open batches no scroll for select h.seq, h.count, h.time, h.body from history h
            where run = wanted and h.seq <= first order by h.seq desc;
    else
        first := (select h.seq from history h where run = wanted and h.seq <= first order by h.seq desc limit 1);
        open batches no scroll for select h.seq, h.count, h.time, h.body from history h
            where run = wanted and h.seq >= first order by h.seq;
    end if;
    while records > 0 and bytes > 0 loop
        fetch batches into seq, count, "time", body;
        exit when not found;
        return next;
        records := records - count;
        bytes := bytes - length(body);
    end loop;
    close batches;
end $$;

create or replace function unread(speaks integer, name text, most bigint)
returns table(id bigint, run text, at float8, body bytea, sender text) language plpgsql stable as $$
declare
    wanted bigint := (select number from run_named(name));
begin
    perform check_format(speaks);
    return query
        -- Each has the time that it will have once `deliver` has been.
        select m.id, name,
            case when m.due = 0 and m.sender is null
                then min(m.at) over (partition by m.due, m.sender is null order by m.late desc, m.place desc, m.id desc)
                else m.at end,
            m.body, m.sender
        from (
            (select false late, i.at place, i.id, i.due, i.at, i.body, i.sender from inbox i
                where i.run = wanted and i.due = 0 order by i.at, i.id limit most)
            union all
            (select false, i.at, i.id, i.due, i.at, i.body, i.sender from inbox i
                where i.run = wanted and i.due <> 0 order by i.at, i.id limit most)
            union all
            select true, 0, a.id, a.due, a.at, a.body, a.sender
            from (
                select *, row_number() over (partition by key order by x.id) nth from arrivals x where x.run = wanted
            ) a
            where key is null or nth = 1 and not exists(select from mail_keys k where k.run = wanted and k.key = a.key)
        ) m
        order by 3, 1 limit most;
end $$;

create or replace function read_checkpoint(speaks integer, name text) returns table(seq bigint, body bytea)
language plpgsql stable as $$
begin
    perform check_format(speaks);
    return query select c.seq, c.body from checkpoints c where run = (select number from run_named(name)) order by piece;
end $$;
