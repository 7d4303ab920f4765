-- The functions that a store calls find their tables whatever the caller's search path, and plan once, for tables
-- that will be large. The rest inherit these settings, which cost time on every call that applies them.
do $$
declare
    name text;
begin
    foreach name in array array[
        'commit_group', 'start_run', 'advance', 'enlist', 'purge', 'renew', 'leave', 'poll', 'fetch_work',
        'seize', 'announce', 'get_runs', 'watched_by', 'scan', 'read_history', 'unread', 'read_checkpoint'
    ] loop
        execute format(
            'alter function %1$I.%2$I set search_path = %1$I, pg_temp set plan_cache_mode = force_generic_plan
            set jit = off set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
            set extra_float_digits = 1',
            current_schema, name
        );
    end loop;
end $$;
