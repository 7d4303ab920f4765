"""A fork of a task on another task list, whose branches travel in chunks. Each chunk is an unlisted run.

The fork's side makes up chunks (`spread`, by `sizes`) and reads their outcomes back (`collector`). A worker on the list
executes one (`chunk`). The fold's rules for both are in `core.chunks`.
"""
