import pytest

from tomatodet.checkpoint.licenses import resolve_licenses
from tomatodet.utils.errors import TomatodetError

NON_COMMERCIAL = "CC BY-NC-SA 4.0"


@pytest.mark.parametrize(
    ("requested", "inherited", "expected"),
    [
        ("MIT", [], ["MIT"]),
        ("CC-BY-NC-SA-4.0", [NON_COMMERCIAL], ["CC-BY-NC-SA-4.0"]),
        ("Proprietary", ["CC BY 4.0", "Apache-2.0"], ["Proprietary", "CC BY 4.0", "Apache-2.0"]),
        ("AGPL-3.0", [NON_COMMERCIAL, "AGPL-3.0"], ["AGPL-3.0", NON_COMMERCIAL]),
    ],
)
def test_inherited_licenses_are_kept(requested, inherited, expected):
    assert resolve_licenses(requested, inherited) == expected


@pytest.mark.parametrize(
    ("requested", "inherited"),
    [("CC-BY-4.0", [NON_COMMERCIAL]), ("MIT", ["MIT", "AGPL-3.0"]), ("MIT", ["CC BY-SA 4.0"]), (" ", [])],
)
def test_relabeling_is_refused(requested, inherited):
    with pytest.raises(TomatodetError, match="`licence`"):
        resolve_licenses(requested, inherited)
