"""A file of keys, operators or tokens that is past the limit is refused unparsed."""

import pytest

import onceward as ow
from onceward._ledger.keys import file
from onceward._mcp.gateway.http import read_tokens
from onceward._web.console import operators


@pytest.mark.parametrize("load", [file.load, operators.load, read_tokens])
def test_a_file_past_the_limit(tmp_path, load):
    (path := tmp_path / "large.json").write_text("[" + "[]," * 400_000 + "[]]")
    path.chmod(0o600)
    with pytest.raises(ow.Error, match="larger than the limit of 1,048,576 bytes"):
        load(path)
