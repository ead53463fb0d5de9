"""The version of the user's code: its frozen copy, its fingerprint, and which trial ran which.

As a call begins, ``fingerprint`` digests the code that can be known in advance, ``selection``
chooses the project's files, and ``frozen`` copies them into the sweep's folder. In each trial,
``overlay`` serves imports and ``open()`` from that copy, and ``watching`` tells the launcher what
was used. ``history`` follows from the journal, and says which results are those of other code.
"""
