"""The transfer engine: jobs that read, write and copy on several threads without the GIL."""
