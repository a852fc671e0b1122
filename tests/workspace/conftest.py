import pytest
from support.folders import project


@pytest.fixture
def folder(tmp_path):
    return project(tmp_path / "my project")


@pytest.fixture
def repo(tmp_path):
    return project(tmp_path / "my repo", git=True)


@pytest.fixture
def mails():
    return []


@pytest.fixture
def mail(app, mails):
    @app.tool(key="to")
    async def mail(to: str, text: str = "") -> None:
        mails.append(to)

    return mail
