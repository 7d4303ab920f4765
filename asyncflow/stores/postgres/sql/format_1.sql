create table format(version integer not null);
insert into format values (0);

-- A name as an index holds it. An index entry is limited to about 2,700 bytes, and a name is not.
create function brief(name text) returns text language sql immutable parallel safe as $$
    select case when octet_length(name) <= 256 then name
        else E'\x1e' || encode(sha256(decode(replace(name, E'\\', E'\\\\'), 'escape')), 'hex') end
$$;

create table workers(
    id text collate "C" primary key,
    lease interval not null,
    expires timestamptz not null,
    suspected timestamptz  -- when another worker first saw that the lease had run out
) with (fillfactor = 20);

-- The commonest append changes no indexed column, and finds room on the row's own page.
create table runs(
    number bigint generated always as identity primary key,
    id text collate "C",  -- null while a purged run's history is being deleted
    machine text collate "C" not null,
    status text not null,
    reason text,
    owner text collate "C",
    epoch bigint not null,
    seq bigint not null,
    checkpoint bigint not null default 0,
    due float8,
    created float8 not null,
    updated float8 not null,
    crashes integer not null default 0,
    finished float8  -- `updated`, once the run is final
) with (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);
create unique index runs_id on runs(brief(id));
create index runs_owned on runs(owner, due) where owner is not null;
create index runs_claimable on runs(brief(machine), due, number)
    where owner is null and due is not null and status in ('running', 'waiting', 'failed');
create index runs_blocked on runs(brief(machine)) where status = 'blocked';
create index runs_final on runs(finished) where finished is not null;
create index runs_purged on runs(number) where status = 'purged';

create table history(
    run bigint, seq bigint, time float8 not null, count integer not null, body bytea not null,
    primary key (run, seq)
);

create table checkpoints(run bigint, seq bigint not null, piece integer, body bytea not null, primary key (run, piece));

-- Mail on its way to an inbox. Posting here locks nothing, so a sender holds nobody up.
create table arrivals(
    id bigint generated always as identity,
    run bigint, due float8 not null, at float8 not null, unblock boolean not null,
    key text collate "C", sender text, body bytea not null,
    primary key (run, id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

create table inbox(
    id bigint, run bigint, due float8 not null, at float8 not null, sender text, body bytea not null,
    primary key (run, id)
) with (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);
create index inbox_order on inbox(run, at, id);
create index inbox_due on inbox(run, due);

create table mail_keys(run bigint, key text collate "C", primary key (run, key));

create table watchers(run bigint, watcher bigint, primary key (run, watcher));
create index watchers_reverse on watchers(watcher, run);
