"""Tables of events, as users bring them. `docs/tables.md` has the rules."""
