"""The docs' speed figures: how each is taken, the rows that it gave, and the tables and plots."""
