"""`relay doctor`: checks what really breaks, and gives the mend. It changes nothing."""
