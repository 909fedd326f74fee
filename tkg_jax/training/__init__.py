"""Host loops, device placement and run folders."""
