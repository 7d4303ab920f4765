-- The functions that a store calls find their tables whatever the caller's search path, and plan once, for tables
-- that will be large. The rest inherit these settings, which cost time on every call that applies them.
do $$
declare
    signature regprocedure;
begin
    for signature in
        select oid from pg_proc where pronamespace = (select oid from pg_namespace where nspname = current_schema)
            and prokind = 'f' and (proargnames[1] = 'speaks' and proname <> 'check_format' or proname = 'announce')
    loop
        execute format(
            'alter function %s set search_path = %I, pg_temp set plan_cache_mode = force_generic_plan
            set jit = off set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
            set extra_float_digits = 1',
            signature, current_schema
        );
    end loop;
end $$;
