"""The project of the how-to page, under Django's own test runner."""

import re
import subprocess
import sys

import psycopg
import pytest
from support import howtos
from support.paths import ROOT
from support.running import running

SETTINGS = """
import sys
if {driver!r} == "psycopg2":  # which Django takes only if it finds no psycopg
    hidden, sys.modules["psycopg"] = sys.modules.get("psycopg"), None
    import django.db.backends.postgresql.base
    del sys.modules["psycopg"]
    assert not hidden and not django.db.backends.postgresql.base.is_psycopg3
SECRET_KEY, INSTALLED_APPS, ROOT_URLCONF, TEST_RUNNER = "test", ["shop"], "urls", "runner.Runner"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {{"default": {database!r}}}
"""
PROJECT = {
    "shop/__init__.py": "",
    "shop/models.py": """
from django.db import models
class Order(models.Model):
    cents = models.IntegerField()
""",
    "shop/provider.py": """
acts = []
def charge(cents):
    acts.append(cents)
    return f"charged {cents}"
""",
    "urls.py": """
from django.urls import path
from shop import test_cases, views
urlpatterns = [
    path("orders", views.place_order),
    path("charging", test_cases.charging_view),
    path("exempt", test_cases.exempt_view),
]
""",
    "shop/test_cases.py": (ROOT / "tests/support/django_cases.py").read_text(),
}


def make_project(ledger, folder, driver):
    parts = psycopg.conninfo.conninfo_to_dict(ledger.owner_url)
    database = {name.upper(): parts.get(name, "") for name in ("user", "host", "port")} | {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": ledger.database,
        "ATOMIC_REQUESTS": True,
        "CONN_MAX_AGE": None,
    }
    settings = SETTINGS.format(driver=driver, database=database)
    howtos.save("django", folder, PROJECT | {"settings.py": settings})
    return {"DJANGO_SETTINGS_MODULE": "settings", "ONCEWARD_DATABASE_URL": ledger.owner_url}


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_the_projects_tests_pass(ledger, tmp_path, driver):
    env = ledger.env | make_project(ledger, tmp_path, driver)
    line = [sys.executable, "-m", "django", "test", "--noinput"]

    run = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=110)

    assert run.returncode == 0, run.stderr
    assert re.search(r"Ran 16 tests", run.stderr), run.stderr
    assert ledger.sql("SELECT count(*) FROM onceward.log") == [(0,)]


async def test_the_worker_of_the_howto_starts(ledger, tmp_path):
    env = make_project(ledger, tmp_path, "psycopg")
    with running(ledger, tmp_path, "-m", "onceward", "worker", "worker:app", **env) as worker:
        await worker.says("The worker of shop is running")
