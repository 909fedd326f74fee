"""What will happen: the chance of an event, with no condition. `docs/forecast.md` has the method."""
