"""`find_batch_size`, and the measuring of memory behind it."""
