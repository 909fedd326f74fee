"""The probabilities of future events, and the backtest of past ones. `docs/forecast.md` has the method."""
