"""Each way to ask for light mode reaches the stored plan and the hooks."""

import json

import pytest

import rig
from rig.config.compose import from_keywords
from rig.launch import plans
from rig.rank import session
from rig.store.folder import RunFolder


@pytest.mark.parametrize("light", [False, True])
def test_the_keyword_of_watch(light, tmp_path, monkeypatch):
    observers, make = [], session.Observer
    monkeypatch.setattr(session, "Observer", lambda *a, **k: observers.append(make(*a, **k)) or observers[-1])
    with rig.watch(out=tmp_path, light=light):
        assert [each.recorder.light for each in observers] == [light]
    assert json.loads(RunFolder(tmp_path).plan.read_text())["light"] is light


def test_it_is_refused_with_every():
    with pytest.raises(rig.UsageError, match="with every some would never be read"):
        rig.watch(light=True, every=2)


def test_the_config_key_is_in_the_plan_and_its_command():
    plan = plans.plan(from_keywords({"scenario": "dlrm_ddp", "light": True}, has_workload=False))
    assert (plan.light, "light=true" in plan.command) == (True, True)
