// Ordinary zod types. Prints their JSON schemas on one line, and then checks a [name, value] on
// each line of its input, with a line that holds zod's complaint or "".
const readline = require("node:readline");
const { zodToJsonSchema } = require("zod-to-json-schema");
const z3 = require("zod3").z;
const z4 = require("zod").z;

function common(z) {
  const point = z.object({ x: z.number(), y: z.number().optional() });
  const tree = z.lazy(() => z.object({ leaf: z.boolean(), kids: z.array(tree).max(2) }));
  return {
    optional: {
      a: z.string().optional(),
      b: z.number().nullable(),
      c: z.boolean().nullish(),
      d: z.array(z.boolean().optional()).max(2),
      e: z.string().default("x").describe("A note"),
      f: z.never().optional(),
      g: z.null(),
      h: z.any(),
    },
    choices: {
      a: z.enum(["red", "red wine", "größe"]),
      b: z.nativeEnum({ One: 1, Twelve: 12 }),
      c: z.union([z.literal(1.5), z.literal(true), z.literal("auto"), z.null()]),
      d: z.union([z.number().int(), point, z.array(point).max(1)]),
      e: z.discriminatedUnion("kind", [
        z.object({ kind: z.literal("text"), value: z.string().regex(/^\d+$/) }),
        z.object({ kind: z.literal("count"), value: z.number().int() }),
      ]),
      f: z.intersection(z.object({ a: z.boolean() }), z.object({ b: z.null() })),
    },
    containers: {
      a: z.record(z.string(), z.number()),
      b: z.record(z.enum(["x", "y"]), z.boolean()),
      c: z.record(z.string().regex(/^k\d$/), z.string().regex(/^\d$/)),
      d: z.tuple([z.string().regex(/^\d$/), z.number(), point]),
      e: z.tuple([z.boolean()]).rest(z.number().int()),
      f: z.array(point).min(1).max(3),
      g: z.object({ a: z.boolean() }).catchall(z.number()),
      h: z.object({ a: z.boolean() }).passthrough(),
      i: tree,
    },
    numbers: {
      a: z.number().int().safe(),
      b: z.number().positive().lt(1),
      c: z.number().gt(-0.25).lte(0.5),
      d: z.number().int().negative().gte(-100).multipleOf(5),
      e: z.number().min(0).max(10).multipleOf(0.25),
      f: z.number().finite(),
    },
    strings: {
      a: z.string().email(),
      b: z.string().url(),
      c: z.string().uuid(),
      d: z.string().datetime({ offset: true }),
      e: z.string().date(),
      f: z.string().duration(),
      g: z.string().base64(),
      h: z.string().ulid(),
      i: z.string().cuid2().max(5),
      j: z.string().startsWith("a b-").endsWith("é.").regex(/^[ -é]{0,9}$/),
      k: z.string().regex(/^(?=.*\d)(?!.*__)[\w-.]{2,6}$/),
    },
  };
}

const only3 = {
  converted: {
    a: z3.coerce.bigint(),
    b: z3.coerce.date(),
    c: z3.string().ip({ version: "v4" }),
    d: z3.string().cidr({ version: "v4" }),
    e: z3.preprocess((list) => new Set(list), z3.set(z3.enum(["a", "b", "c"])).min(2)),
    f: z3.preprocess((list) => new Set(list), z3.set(z3.number())),
    g: z3.preprocess((pairs) => new Map(pairs), z3.map(z3.boolean(), z3.null())),
  },
};
const only4 = {
  ranges: { a: z4.int32(), b: z4.uint32(), c: z4.float32(), d: z4.float64(), e: z4.int() },
  formats: {
    a: z4.iso.time(),
    b: z4.iso.datetime({ local: true, precision: -1 }),
    c: z4.ipv4(),
    d: z4.ipv6(),
    e: z4.hostname(),
    f: z4.e164(),
    g: z4.uuidv7(),
    h: z4.templateLiteral(["v", z4.int(), z4.enum(["a", "b"])]),
  },
  objects: {
    a: z4.partialRecord(z4.enum(["x", "y"]), z4.int()),
    b: z4.looseRecord(z4.string().regex(/^k\d$/), z4.boolean()),
    c: z4.xor([z4.boolean(), z4.int()]),
    d: z4.tuple([z4.boolean(), z4.int().optional()]),
    e: z4.json(),
  },
};

const cases = {};
for (const [version, z, groups, convert] of [
  ["zod3", z3, { ...common(z3), ...only3 }, zodToJsonSchema],
  ["zod4", z4, { ...common(z4), ...only4 }, z4.toJSONSchema],
]) {
  for (const [group, fields] of Object.entries(groups)) {
    const type = z.object(fields);
    cases[`${version}-${group}`] = { type, schema: convert(type) };
  }
}
const schemas = Object.entries(cases).map(([name, { schema }]) => [name, schema]);
console.log(JSON.stringify(Object.fromEntries(schemas)));
readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const [name, value] = JSON.parse(line);
  console.log(JSON.stringify(cases[name].type.safeParse(value).error?.message ?? ""));
});
