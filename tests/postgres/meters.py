"""Looking into a store's calls from a transaction round each."""


async def hold_commits_back(connection, schema):
    """Have `exchange` leave committing to its caller, as it must inside a transaction block."""
    definition = await connection.fetchval("select pg_get_functiondef($1::text::regproc)", f"{schema}.exchange")
    await connection.execute(definition.replace("commit;", "null;"))
