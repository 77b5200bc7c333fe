"""The questions that the terminal and the page both ask of the store."""
