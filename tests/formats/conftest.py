import gzip
import uuid

import pytest

from tests.formats.write import HERE


@pytest.fixture
def restore(request, tmp_path):
    """Gives the URL of a copy of the stored database with that file name."""

    def restore(name, server=None):
        stored = gzip.decompress((HERE / name).read_bytes())
        if "sqlite" in name:
            (tmp_path / "store.db").write_bytes(stored)
            return f"sqlite:///{tmp_path}/store.db"
        server, schema = server or request.getfixturevalue("postgres"), f"released_{uuid.uuid4().hex}"
        server.tool("psql", "--quiet", "--set=ON_ERROR_STOP=1", input=stored.replace(b"released", schema.encode()))
        return f"{server.dsn}?schema={schema}"

    return restore
