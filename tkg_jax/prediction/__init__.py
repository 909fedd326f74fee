"""Questions by name, and answers by name."""
