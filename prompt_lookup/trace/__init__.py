"""`--trace`: a page that steps through the passes of one reply. The page itself is in web/."""
