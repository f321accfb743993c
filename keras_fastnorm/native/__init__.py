"""The compiled kernels. The installer puts their libraries here."""
