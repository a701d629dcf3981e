"""What is stored in topics: sessions, history, models and the catalogue."""
