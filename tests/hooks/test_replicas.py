from pathlib import Path

from tests.toys import Net, Toy


class FussyNet(Net):
    def mix(self, x):
        if x.device.index == 1:
            raise KeyError("one")
        if x.device.index == 3:
            raise ValueError("three")
        return x


class Fussy(Toy):
    def model(self):
        return FussyNet()


def test_every_replicas_error_is_kept(run):
    report = run(Fussy(), strategy="dp", world_size=4, device="virtual")
    assert [(each.code, each.ranks, each.message) for each in report.findings] == [
        ("run.crash", [1], "KeyError: 'one'"),
        ("run.crash", [3], "ValueError: three"),
    ]
    assert 'raise ValueError("three")' in Path(report.run.out, "attempt-0/rank-0/output.log").read_text()


def test_a_caught_replica_error_is_not_a_crash(run):
    class Forgiving(Fussy):
        def loss(self, model, batch):
            try:
                return super().loss(model, batch)
            except KeyError:
                return super().loss(model.module, batch)

    report = run(Forgiving(), strategy="dp", world_size=4, device="virtual")
    assert [each.code for each in report.findings] == ["run.nothing-compared"]  # no pass of DataParallel ended


def test_one_replica_leaves_placement_not_checked(run):
    report = run(Toy(), strategy="dp", world_size=1)
    assert "one device" in report.checks["placement"].skipped[0].reason
