"""Where values come from, a critic or forks, and the page that shows them."""
