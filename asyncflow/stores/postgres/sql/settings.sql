-- Every function finds its tables whatever the caller's search path, and plans once, for tables that will be large.
-- Functions in plain SQL are called only by these, and have no settings so that they can be inlined.
do $$
declare
    name regprocedure;
begin
    for name in
        select p.oid from pg_proc p join pg_namespace n on n.oid = pronamespace join pg_language l on l.oid = prolang
        where nspname = current_schema and lanname = 'plpgsql'
    loop
        execute format(
            'alter function %s set search_path = %I, pg_temp set plan_cache_mode = force_generic_plan set jit = off
            set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set extra_float_digits = 1',
            name, current_schema
        );
    end loop;
end $$;
