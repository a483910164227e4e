"""Model syntaxes as data: the files, their schema, and the way to write a call in one."""
