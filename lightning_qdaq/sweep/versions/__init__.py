"""What a call does about its code: freezing it, and keeping results of other code apart.

The means are in ``lightning_qdaq.code``. These modules apply them to a plan and a folder.
"""
