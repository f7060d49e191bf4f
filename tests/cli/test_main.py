import errno

import pytest

from tomatodet import TomatodetError
from tomatodet.cli.main import exit_on_error
from tomatodet.utils.logging import logger

FLAGS = {"depth_scale": "--depth-scale", "video": "--video", "backend": "--backend"}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (TomatodetError("set `depth_scale`, not `scale`"), "set --depth-scale, not `scale`"),
        (TomatodetError("`video=False` or `backend='torch'`"), "--no-video or --backend torch"),
        (OSError(errno.ENOSPC, "No space left", "a.mp4"), "the disk is full while writing a.mp4"),
    ],
)
def test_error_becomes_a_message_with_flags(error, expected):
    with pytest.raises(SystemExit) as exit_info, exit_on_error(FLAGS):
        raise error
    assert exit_info.value.code.startswith(f"error: {expected}")


def test_log_records_show_flags_only_inside_a_command(capsys):
    with exit_on_error(FLAGS):
        logger.warning("100% `depth_scale`")
    logger.warning("`depth_scale`")
    assert capsys.readouterr().err.splitlines() == ["100% --depth-scale", "`depth_scale`"]
