"""The parts of ``Timer``: clocks, phases, timed blocks and tables."""
