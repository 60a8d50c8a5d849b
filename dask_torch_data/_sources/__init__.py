"""Users' inputs made into one form: which entries of which chunks make up each row."""
