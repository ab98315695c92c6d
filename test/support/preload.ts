import { setDefaultTimeout } from "bun:test";

// Longer than until()'s limit, so that a wait which fails says what it waited for.
setDefaultTimeout(30_000);
