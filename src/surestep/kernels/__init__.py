"""The arithmetic of an update, behind one interface (`backend.py`) with several back ends."""
