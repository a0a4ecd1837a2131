"""Files to `ParsedLogs`. Each reader defines a `Format` (see `fragments`), and `read.FORMATS` lists them."""
