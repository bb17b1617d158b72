"""A short form of scripts/soak."""

from support import soak


def test_spells_and_pauses_raise_no_false_alarm_and_a_real_hang_is_then_found(capsys):
    soak.main(["--minutes=0", "--ranks=2", "--burners=0", "--stall-after=2", "--spell=3"])
    said = capsys.readouterr().out
    assert "0 bundles while the job was healthy" in said
    assert all(f"x {what}" in said for what in ("idle()", "idle queue", "checkpoint", "pause of the ranks and"))
