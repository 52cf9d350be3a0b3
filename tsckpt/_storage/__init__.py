"""Files and folders, local or remote, and how to change them safely. Knows no format."""
