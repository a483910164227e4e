"""Error recovery, for text that the strict readers cannot read, or can read in more than one way.

Read the modules in this order:

    openers       irregular headers, garbled or missing openers, and calls in another model's format
    value_checks  signs that a value is ambiguous: misspelt markers, and backslashes that were not doubled
    ambiguity     a search for the best reading of a turn whose values hold the format's own markers
"""
