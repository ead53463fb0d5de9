"""How a program reaches a trial whose process is no fork of it.

``task.py`` takes and loads the snapshot. ``parcels.py`` pickles its values, with the help of
``pickling.py``, ``arrays.py`` and ``stand_ins.py``. ``addresses.py`` finds the modules' state.
"""
