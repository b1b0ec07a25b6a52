"""The lint of machine code, on model-written listings with one planted fault each."""

from types import SimpleNamespace

import pytest
import triton

from attnkern.backends._triton import hazards
from attnkern.backends._triton.hazards import parse

SOUND = """
UMOV UR4, 0x400
UMOV UR9, URZ
.L_x_0:
LDSM.16.M88.4 R8, [R2]
UIADD3 UR6, UP0, UR4, 0x2, URZ
UIADD3.X UR7, UR9, 0x40000040, URZ, UP0, !UPT
HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4].tnspB, R24, gsb0
IADD3 R12, R12, 0x1, RZ
WARPGROUP.DEPBAR.LE gsb0, 0x0
@P0 BRA `(.L_x_0)
STG.E [R4.64], R24
EXIT
"""


def code(listing):
    lines = listing.strip().splitlines()
    return parse("\n".join(x if x.startswith(".") else f"  /*{i:04x}*/  {x} ;" for i, x in enumerate(lines)))


@pytest.mark.parametrize(
    ("old", "new", "complaint", "culprit"),
    [
        ("gsb0, 0x0", "gsb0, 0x1", "still using", "LDSM.16.M88.4"),  # in the loop's next round
        ("IADD3 R12", "IADD3 R11", "still using", "IADD3"),  # the last register of the left factor
        ("IADD3 R12", "IADD3 R31", "still using", "IADD3"),  # and of the sum
        ("UIADD3 UR6, UP0", "UIADD3 UR5, UP0", "never set", "HGMMA.64x16x16.F32.BF16"),
        ("IADD3 R12, R12, 0x1, RZ", "UMOV UR9, 0x1", "stale register", "UIADD3.X"),
    ],
)
def test_each_planted_fault_is_found(old, new, complaint, culprit):
    assert hazards.find_hazards(code(SOUND)) == {}
    ((what, where),) = hazards.find_hazards(code(SOUND.replace(old, new))).items()
    assert complaint in what
    assert [x.name for x in where] == [culprit]


def test_a_race_is_refused_before_it_runs_and_a_sound_kernel_is_read_once(monkeypatch, tmp_path):
    read = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(hazards, "disassemble", lambda listing: read.append(listing) or code(listing))
    sound, racy = (
        SimpleNamespace(name="kernel", hash=digit * 64, asm={"ptx": "wgmma", "cubin": listing})
        for digit, listing in (("1", SOUND), ("2", SOUND.replace("gsb0, 0x0", "gsb0, 0x1")))
    )
    for _ in range(2):
        hazards.require_sound(sound)
        with pytest.raises(hazards.Miscompiled, match="register race"):
            hazards.require_sound(racy)
    assert read.count(SOUND) == 1
