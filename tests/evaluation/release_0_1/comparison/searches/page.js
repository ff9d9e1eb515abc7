// Draws traces as lanes along a token axis. Only the rows in sight are drawn, so thousands stay smooth.
"use strict";
