"""Tally: counted evidence and a small scorer, for both tasks. `docs/tally.md` describes the method."""
