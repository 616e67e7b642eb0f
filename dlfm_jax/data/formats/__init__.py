"""One reader module for each input format. A reader returns a `Source`; `registry.FORMATS` lists them all."""
