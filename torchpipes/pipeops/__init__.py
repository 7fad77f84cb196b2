"""The built-in ops, and the means to write and check one."""
