"""What is stored: records, envelopes, names, and the stored form of a value."""
