"""`fastmcl reproduce`: the papers' tables and figures, and experiments of your own in the same form."""
