import { setDefaultTimeout } from "bun:test";

// Longer than until()'s limit, so that a wait which fails says what it waited for.
// Bun applies this to the first file only, so `npm test` passes the same limit as a flag.
setDefaultTimeout(30_000);
