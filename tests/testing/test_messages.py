"""pytest's process reads a rank's messages while the rank writes them."""

import io
from pathlib import Path

import msgspec

from rig.testing import supervisor
from rig.testing.messages import DeviceChosen, RankFiles


def test_a_message_that_is_completed_while_it_is_read(tmp_path, monkeypatch):
    rank, line = supervisor.TestRank(None, RankFiles(tmp_path), 0), msgspec.json.encode(DeviceChosen("cpu")) + b"\n"
    rank.folder.messages.write_bytes(line[:9])

    class Growing(io.FileIO):
        def readinto(self, buffer):
            if not (length := super().readinto(buffer)):
                with io.FileIO(self.name, "r+") as file:
                    file.write(line)
            return length

        read, readall = io.RawIOBase.read, io.RawIOBase.readall

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, mode: io.BufferedReader(Growing(path)))
        rank.read_messages()
    rank.read_messages()
    assert rank.device == "cpu"
