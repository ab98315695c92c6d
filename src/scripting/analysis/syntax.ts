// A Lua text's tree, with each name tied to its variable and each variable to all that can be stored in it.
import {
  type CallExpression,
  type Expression,
  type FunctionDeclaration,
  type Identifier,
  type Node,
  parse,
  type StringCallExpression,
  type TableCallExpression,
} from "luaparse";

export type Call = CallExpression | StringCallExpression | TableCallExpression;

export type Origin =
  /** With `skip`, a later result of a call. */
  | { kind: "value"; value: Expression; skip?: number }
  | { kind: "parameter"; of: FunctionDeclaration; at: number }
  /** The second variable of `for _, v in iterator`. */
  | { kind: "element"; iterator: Expression }
  | { kind: "unknown" };

export interface Variable {
  /** Null for a local. */
  global: string | null;
  /** The function that declares it. */
  owner: FunctionDeclaration | null;
  origins: Origin[];
  reads: Identifier[];
  writes: Identifier[];
}

const UNKNOWN: Origin = { kind: "unknown" };

export function isCall(node: Node | undefined): node is Call {
  return node?.type.endsWith("CallExpression") === true;
}

export function argumentsOf(call: Call): Expression[] {
  return call.type === "StringCallExpression" ? [call.argument] : [call.arguments].flat();
}

export function startOf(node: Node): number {
  return (node as unknown as { range: number[] }).range[0];
}

/** The last expression of a list may stand for any number of values. */
export function spreads(node: Node | undefined): boolean {
  return isCall(node) || node?.type === "VarargLiteral";
}

/** What the nth place gets from a list. Null for nil. */
export function originAt(values: Expression[], at: number): Origin | null {
  if (at < values.length) return { kind: "value", value: values[at] };
  const last = values[values.length - 1];
  return spreads(last) ? { kind: "value", value: last, skip: at - values.length + 1 } : null;
}

function childrenOf(node: Node): Node[] {
  return Object.values(node).flatMap((field) => [field].flat().filter((child) => child?.type !== undefined));
}

export class Syntax {
  readonly calls: Call[] = [];
  readonly functions: FunctionDeclaration[] = [];
  readonly globals = new Map<string, Variable>();
  /** It gives some table a field under a name, or under a computed key. */
  setsFields = false;
  readonly #variables = new Map<Identifier, Variable>();
  readonly #parents = new Map<Node, Node>();
  /** Fields that are assigned to. */
  readonly #targets = new Set<Node>();
  /** By name, the innermost last. */
  readonly #visible = new Map<string, Variable[]>();
  #declared: string[] = [];
  #function: FunctionDeclaration | null = null;

  /** Throws for what is not Lua 5.1. */
  constructor(code: string) {
    const chunk = parse(code, { luaVersion: "5.1", comments: false, ranges: true, encodingMode: "pseudo-latin1" });
    this.#block(chunk, chunk.body);
  }

  variableOf(node: Node | undefined): Variable | undefined {
    return node?.type === "Identifier" ? this.#variables.get(node) : undefined;
  }

  parentOf(node: Node): Node | undefined {
    return this.#parents.get(node);
  }

  isAssigned(field: Node): boolean {
    return this.#targets.has(field);
  }

  /** The functions around a node, the innermost first. */
  functionsAround(node: Node): FunctionDeclaration[] {
    const found: FunctionDeclaration[] = [];
    for (let at = this.parentOf(node); at !== undefined; at = this.parentOf(at)) {
      if (at.type === "FunctionDeclaration") found.push(at);
    }
    return found;
  }

  /** For a global or one of its fields, such as `table.remove`. Redis lets no script change either. */
  builtinOf(node: Node): string | null {
    if (node.type === "Identifier") return this.variableOf(node)?.global ?? null;
    if (node.type !== "MemberExpression" || node.indexer !== ".") return null;
    const table = this.variableOf(node.base)?.global;
    return table ? `${table === "server" ? "redis" : table}.${node.identifier.name}` : null;
  }

  /** The local in which the expression's value is stored, if that holds nothing else. */
  holderOf(node: Node): Variable | undefined {
    const parent = this.parentOf(node);
    const declared =
      parent?.type === "LocalStatement" ? parent.variables[parent.init.indexOf(node as Expression)] : null;
    const name = node.type === "FunctionDeclaration" && node.isLocal ? node.identifier : declared;
    const variable = this.variableOf(name ?? undefined);
    return variable?.origins.length === 1 ? variable : undefined;
  }

  /** The call of which the node is the function. */
  callOf(node: Node): Call | undefined {
    const parent = this.parentOf(node);
    return isCall(parent) && parent.base === node ? parent : undefined;
  }

  #declare(name: Identifier, origin: Origin | null): void {
    const variable = { global: null, owner: this.#function, origins: origin ? [origin] : [], reads: [], writes: [] };
    this.#variables.set(name, variable);
    this.#visible.getOrInsert(name.name, []).push(variable);
    this.#declared.push(name.name);
  }

  #resolve(name: Identifier): Variable {
    const variable =
      this.#visible.get(name.name)?.at(-1) ??
      this.globals.getOrInsert(name.name, { global: name.name, owner: null, origins: [], reads: [], writes: [] });
    this.#variables.set(name, variable);
    return variable;
  }

  #block(parent: Node, nodes: Node[], declare?: () => void): void {
    const outer = this.#declared;
    this.#declared = [];
    declare?.();
    this.#visitAll(parent, nodes);
    for (const name of this.#declared) this.#visible.get(name)?.pop();
    this.#declared = outer;
  }

  #visitAll(parent: Node, nodes: Node[]): void {
    for (const node of nodes) {
      this.#parents.set(node, parent);
      this.#visit(node);
    }
  }

  #assign(parent: Node, target: Expression, origin: Origin | null): void {
    if (target.type !== "Identifier") {
      this.#targets.add(target);
      this.setsFields = true;
      return this.#visitAll(parent, [target]);
    }
    const variable = this.#resolve(target);
    this.#parents.set(target, parent);
    variable.writes.push(target);
    variable.origins.push(origin ?? { kind: "value", value: { type: "NilLiteral", value: null, raw: "nil" } });
  }

  #visitFunction(node: FunctionDeclaration): void {
    const { identifier, parameters } = node;
    const itself: Origin = { kind: "value", value: node };
    if (node.isLocal) this.#declare(identifier as Identifier, itself);
    else if (identifier !== null) this.#assign(node, identifier, itself);
    const outer = this.#function;
    this.#function = node;
    this.functions.push(node);
    this.#block(node, node.body, () => {
      const implicit = (name: string): void => this.#declare({ type: "Identifier", name }, UNKNOWN);
      if (identifier?.type === "MemberExpression" && identifier.indexer === ":") implicit("self");
      parameters.forEach((parameter, at) => {
        if (parameter.type === "Identifier") this.#declare(parameter, { kind: "parameter", of: node, at });
        else implicit("arg");
      });
    });
    this.#function = outer;
  }

  #visit(node: Node): void {
    if (isCall(node)) this.calls.push(node);
    this.setsFields ||= node.type.startsWith("TableKey");
    switch (node.type) {
      case "Identifier":
        return void this.#resolve(node).reads.push(node);
      case "MemberExpression":
        return this.#visitAll(node, [node.base]);
      case "TableKeyString":
        return this.#visitAll(node, [node.value]);
      case "FunctionDeclaration":
        return this.#visitFunction(node);
      case "LocalStatement":
        this.#visitAll(node, node.init);
        for (const [at, name] of node.variables.entries()) this.#declare(name, originAt(node.init, at));
        return;
      case "AssignmentStatement":
        this.#visitAll(node, node.init);
        for (const [at, target] of node.variables.entries()) this.#assign(node, target, originAt(node.init, at));
        return;
      case "ForNumericStatement":
        this.#visitAll(node, [node.start, node.end, ...(node.step ? [node.step] : [])]);
        return this.#block(node, node.body, () => this.#declare(node.variable, UNKNOWN));
      case "ForGenericStatement":
        this.#visitAll(node, node.iterators);
        return this.#block(node, node.body, () => {
          const element: Origin =
            node.iterators.length === 1 ? { kind: "element", iterator: node.iterators[0] } : UNKNOWN;
          for (const [at, name] of node.variables.entries()) this.#declare(name, at === 1 ? element : UNKNOWN);
        });
      case "RepeatStatement":
        return this.#block(node, [...node.body, node.condition]);
      case "IfClause":
      case "ElseifClause":
      case "WhileStatement":
        this.#visitAll(node, [node.condition]);
        return this.#block(node, node.body);
      case "ElseClause":
      case "DoStatement":
        return this.#block(node, node.body);
      default:
        return this.#visitAll(node, childrenOf(node));
    }
  }
}
