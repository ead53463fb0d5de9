"""Where a fresh interpreter starts: ``ROLE DESCRIPTOR SYS_PATH``."""

import sys

from lightning_qdaq.process import rank, supervisor, template
from lightning_qdaq.process.inheritance import Inheritance
from lightning_qdaq.process.limits import reporting_limits
from lightning_qdaq.process.titles import set_title
from lightning_qdaq.system.channel import Channel


def main() -> None:
    role, channel = sys.argv[1], Channel.adopt(int(sys.argv[2]))
    try:
        if role == "template":
            template.serve(channel, channel.receive(), Inheritance())
        elif role == "supervisor":
            set_title(role)
            with reporting_limits(channel):
                supervisor.serve(channel, channel.receive(), None)
        else:
            setup, assignment, place = channel.receive()
            rank.serve(channel, setup, assignment, place, None)
    except EOFError:
        pass  # Whoever started this process has gone, and with them the need for it.
