"""The questions that the terminal and the page both ask of the store. Each answer's fields are its JSON's keys."""
