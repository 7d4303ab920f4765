-- Leases and changes of ownership. Leases run on the database's clock, and `due` on the workers'.
-- A poll that finds nothing to do writes nothing.

create or replace function renew(speaks integer, worker text, seconds float8) returns void language plpgsql as $$
begin
    perform check_format(speaks), durably();
    insert into workers(id, lease, expires, server)
    values (worker, seconds * interval '1s', clock_timestamp() + seconds * interval '1s', pg_postmaster_start_time())
    on conflict (id) do update set expires = excluded.expires, server = excluded.server, suspected = null;
end $$;

create or replace function leave(speaks integer, worker text) returns void language plpgsql as $$
begin
    perform check_format(speaks), take_turn(worker);
    delete from workers where id = worker;
    perform pass_on_offers_to_the_gone();
end $$;

-- A lease that ran out while the database was away says nothing about its worker. So one that another server granted,
-- before a restart or a promotion, begins again. A worker is dead only when this worker has been in touch (`calm`) for
-- a whole lease, and when it has then been suspected for longer than a live one takes to renew.
create or replace function bury_the_dead(worker text, calm float8) returns void language plpgsql as $$
declare
    other record;
    holder text := '';
begin
    for other in
        select * from workers
        where id <> worker and (
            server <> pg_postmaster_start_time()
            or expires < clock_timestamp() and extract(epoch from lease) < calm
                and (suspected is null or suspected + least(lease / 2, '1.25s') < clock_timestamp())
        )
        for update skip locked
    loop
        if other.server <> pg_postmaster_start_time() then
            update workers
            set expires = clock_timestamp() + lease, server = pg_postmaster_start_time(), suspected = null
            where id = other.id;
        elsif other.suspected is null then
            update workers set suspected = clock_timestamp() where id = other.id;
        else
            delete from workers where id = other.id;
        end if;
    end loop;
    loop
        select owner into holder from runs where owner > holder order by owner limit 1;
        exit when not found;
        continue when holder = worker or exists(select from workers where id = holder);
        update runs set owner = null, epoch = epoch + 1, due = 0, crashes = crashes + (status = 'running')::integer
        where number = any(array(select number from runs where owner = holder for no key update skip locked));
    end loop;
end $$;

-- Runs that the worker owns but does not hold. None may be skipped.
create or replace function free_strays(worker text, holding jsonb) returns void language plpgsql as $$
declare
    strays bigint[] := array(select number from runs where owner = worker and not holding ? id);
begin
    perform from runs where number = any(strays) order by number for no key update;
    update runs set owner = null, epoch = epoch + 1, due = 0 where number = any(strays) and owner = worker;
end $$;

create or replace function deliver_arrivals() returns void language plpgsql as $$
declare
    numbers bigint[] := array(select distinct run from arrivals order by run limit 1000);
begin
    if numbers <> '{}' then
        perform deliver(numbers);
        delete from arrivals where ctid = any(array(
            select ctid from arrivals where run = any(numbers) and (select id from runs where number = run) is null
            for update skip locked
        ));
    end if;
end $$;

-- The reply is small, as the server holds the locks until it has sent it. Bodies come from `fetch_work`.
create or replace function poll(
    speaks integer, worker text, now float8, machines text[], limits text[], room integer, leftovers boolean,
    holding text, calm float8,
    out claimed text, out has_mail boolean, out undelivered boolean, out next_due float8, out enrolled boolean
) language plpgsql as $$
declare
    numbers bigint[] := '{}';
    earliest float8;
    any_refused boolean;
    most integer;
begin
    perform check_format(speaks), durably(), take_turn(worker);
    if holding is not null then
        perform free_strays(worker, holding::jsonb);
    end if;
    perform bury_the_dead(worker, calm), deliver_arrivals();
    select (select w.machines is not null from workers w where id = worker), (
        select true from runs
        where refusers is not null and owner is null and status in ('running', 'waiting', 'failed', 'blocked')
        order by brief(machine) limit 1
    ) into enrolled, any_refused;
    -- A worker that was taken for dead would lose what it claimed, until it has renewed.
    if enrolled is null then
        room := 0;
    end if;
    if any_refused then
        perform pass_on_offers_to_the_gone();
    end if;
    for n in 1 .. cardinality(machines) loop
        most := least(room, cardinality(numbers) + limits[n]::integer);
        if any_refused then
            next_due := least(next_due, offer_what_is_due(machines[n], now));
            numbers := numbers || claim_offered(worker, machines[n], now, most - cardinality(numbers));
        end if;
        continue when leftovers;
        earliest := earliest_claimable(machines[n]);
        if earliest <= now and cardinality(numbers) < most then
            with chosen as materialized (
                select number from runs
                where brief(machine) = brief(machines[n]) and due <= now
                    and owner is null and refusers is null and status in ('running', 'waiting', 'failed')
                order by due, number limit most - cardinality(numbers)
                for no key update skip locked
            ), taken as (
                update runs set owner = worker, epoch = epoch + 1 where number = any(array(table chosen))
                returning number, due
            )
            select numbers || array_agg(number order by due, number) into numbers from taken;
            earliest := earliest_claimable(machines[n]);
        end if;
        next_due := least(next_due, earliest);
    end loop;
    select due into earliest from runs where owner = worker and due is not null order by due limit 1;
    next_due := least(next_due, earliest);
    has_mail := coalesce(earliest <= now, false);
    undelivered := exists(select from arrivals where (select owner from runs where number = run) = worker);
    if numbers <> '{}' then
        select json_agg(run order by n) into claimed
        from unnest(numbers) with ordinality u(wanted, n), lateral (select * from runs where number = wanted offset 0) run;
    end if;
end $$;

create or replace function earliest_claimable(name text) returns float8 language plpgsql as $$
begin
    return (
        select due from runs
        where brief(machine) = brief(name) and due is not null
            and owner is null and refusers is null and status in ('running', 'waiting', 'failed')
        order by due limit 1
    );
end $$;

-- The short histories among those of the claimed runs, with `id` null, and then the worker's mail.
-- Past either limit comes one more piece of mail, to show that there is more.
create or replace function fetch_work(
    speaks integer, worker text, now float8, claimed text[], short integer, most integer, bytes integer
) returns table(id bigint, run text, at float8, body bytea, sender text, seq bigint, count integer)
language plpgsql stable as $$
declare
    mine record;
begin
    perform check_format(speaks);
    return query
        select null::bigint, name, h.time, h.body, null, h.seq, h.count
        from unnest(claimed) name, run_named(name) r,
            lateral (select *, max(length(x.body)) over () longest from history x where x.run = r.number) h
        where longest < short order by name, h.seq;
    for mine in select r.number, r.id from runs r where r.owner = worker and r.due <= now order by r.due loop
        run := mine.id;
        for id, at, body, sender in
            select m.id, m.at, m.body, m.sender from inbox m
            where m.run = mine.number and (m.due <= now) is true order by m.at, m.id
        loop
            return next;
            if most <= 0 or bytes < 0 then
                return;
            end if;
            most := most - 1;
            bytes := bytes - length(body);
        end loop;
    end loop;
end $$;

create or replace function seize(speaks integer, name text, until float8) returns setof runs language plpgsql as $$
begin
    perform check_format(speaks), durably();
    return query update runs set
            owner = null, epoch = epoch + 1, crashes = 0, due = until, refusers = null, offered = false,
            status = case when status = 'blocked' then 'running' else status end,
            reason = case when status <> 'blocked' then reason end
        where brief(id) = brief(name) returning *;
    delete from offers where run = (select number from run_named(name));
end $$;

-- Wake the listeners if asked to, or if any of these transactions has ended. Gives those that have not.
create or replace function announce(sender text, regardless boolean, transactions text[]) returns text[]
language plpgsql as $$
declare
    open text[] := array(
        select id from unnest(transactions) id where not pg_visible_in_snapshot(id::xid8, pg_current_snapshot())
    );
begin
    if regardless or open <> transactions then
        perform pg_notify(current_schema, sender);
    end if;
    return open;
end $$;
